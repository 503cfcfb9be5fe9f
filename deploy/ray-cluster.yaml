# A Ray cluster for fedgap on machines that you reach by SSH; see docs/deployment.md.
# Fill in the four values in capitals, then, from the repository's root, in fedgap's environment:
#
#   pip install --constraint constraints.txt build "ray[default]"
#   python -m build --wheel
#   ray get-auth-token --generate
#   RAY_AUTH_MODE=token ray up deploy/ray-cluster.yaml
#
# For a cloud, replace `provider` and `auth` with those of Ray's example for it.
cluster_name: fedgap

provider:
  type: local
  head_ip: HEAD_HOST
  worker_ips: [WORKER_HOST]

auth:
  ssh_user: YOUR_USER
  # The launcher copies this key to the head, which starts the workers with it. Use a key without a
  # passphrase that opens these machines alone.
  ssh_private_key: ~/.ssh/YOUR_KEY

file_mounts:
  ~/fedgap/dist: ./dist
  ~/fedgap/constraints.txt: ./constraints.txt
  ~/fedgap/deploy/install_torch.py: ./deploy/install_torch.py
  ~/.ray/auth_token: ~/.ray/auth_token

# The machines need rsync, and Python 3.14 with its venv module, the same patch release on all.
setup_commands:
  - chmod 600 ~/.ray/auth_token
  - python3.14 -m venv ~/fedgap/venv
  - ~/fedgap/venv/bin/python ~/fedgap/deploy/install_torch.py  # add --gpu for --device cuda
  - >-
    ~/fedgap/venv/bin/pip install --quiet --constraint ~/fedgap/constraints.txt
    "ray[default]" ~/fedgap/dist/fedgap-*.whl
  - ~/fedgap/venv/bin/pip install --quiet --force-reinstall --no-deps ~/fedgap/dist/fedgap-*.whl
  # The launcher's own commands call `ray` in a login shell.
  - grep -qs fedgap/venv ~/.bashrc || echo 'export PATH=~/fedgap/venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

# Every node wants the token, and the dashboard listens on the head's loopback alone.
head_start_ray_commands:
  - ~/fedgap/venv/bin/ray stop
  - >-
    PATH=~/fedgap/venv/bin:$PATH RAY_AUTH_MODE=token ray start --head --port=6379
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ~/fedgap/venv/bin/ray stop
  - >-
    PATH=~/fedgap/venv/bin:$PATH RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
    --disable-usage-stats
