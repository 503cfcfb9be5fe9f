# Runs a fedgap study on Kubernetes, on a Ray cluster that grows with the work and ends with it;
# see docs/deployment.md. The cluster needs the KubeRay operator, 1.5.1 or later. Fill in the two values in
# capitals, then:
#
#   docker build --build-arg PACKAGES="ray[default]" --tag YOUR_IMAGE . && docker push YOUR_IMAGE
#   kubectl apply --filename deploy/kuberay-job.yaml
#
# YOUR_CLAIM is a ReadWriteMany volume that user 1000 can write. It holds mine.toml and its data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: fedgap
spec:
  entrypoint: fedgap run /study/mine.toml --runtime ray --out /study/runs/mine
  backoffLimit: 2  # if the head is lost, a new cluster resumes the run
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # Ray runs any code for whoever can reach it. KubeRay generates a token, gives it to every
    # container, and sends it with its own requests. A token set only under `env` gets those a 401.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      env: &environment
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no blocks run here: fedgap collects them, and analyzes them at the end
      template:
        spec:
          containers:
            - name: ray-head
              image: &image YOUR_IMAGE
              env: *environment
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
              # KubeRay's own probes may call wget, which the image lacks.
              readinessProbe: {tcpSocket: {port: 8265}}
              livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 60, failureThreshold: 12}
              volumeMounts: &mounts
                - {name: study, mountPath: /study}
          volumes: &volumes
            - {name: study, persistentVolumeClaim: {claimName: YOUR_CLAIM}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 16  # fedgap asks for a CPU for each waiting block, so this sets the cost
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                resources:
                  requests: &worker {cpu: "8", memory: 16Gi}
                  limits: *worker
                readinessProbe: {tcpSocket: {port: 52365}}  # the node's agent
                livenessProbe: {tcpSocket: {port: 52365}, initialDelaySeconds: 60, failureThreshold: 12}
                volumeMounts: *mounts
            volumes: *volumes
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: ray-job-submitter
          image: *image
          env: *environment
