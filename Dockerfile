FROM python:3.14-slim

# Options for --build-arg: GPU=1 takes the CUDA build of torch, PIP_INDEX_URL names a mirror, and
# PACKAGES are more packages to install.
ARG GPU
ARG PACKAGES
ARG PIP_INDEX_URL
ARG PIP_NO_CACHE_DIR=1
ARG UV_NO_CACHE=1

# The dependencies come first, so that a change of the source does not fetch them again.
COPY pyproject.toml constraints.txt /source/
COPY deploy/install_torch.py /source/deploy/
RUN python /source/deploy/install_torch.py $(test "${GPU:-0}" = 0 || echo --gpu) \
 && python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    < /source/pyproject.toml > /source/requirements.txt \
 && pip install --constraint /source/constraints.txt --requirement /source/requirements.txt $PACKAGES

COPY . /source
RUN pip install --no-deps /source

# A small run checks the install, and compiles the usual kernels once for all containers.
# A container may run under any user id, so the cache is open to all, and the run has a temporary
# HOME: directories that root made in the real one would not be writable.
ENV HOME=/tmp NUMBA_CACHE_DIR=/var/cache/fedgap PYTHONUNBUFFERED=1
RUN mkdir /tmp/trial \
 && HOME=/tmp/trial fedgap run digits --set replicates.datasets=8 --out /tmp/trial/run \
 && rm -rf /tmp/trial \
 && chmod -R a+rwX /var/cache/fedgap

# torch asks for the user's name, which an arbitrary id lacks.
ENV USER=fedgap
USER 1000:1000
WORKDIR /study
CMD ["fedgap", "--help"]
