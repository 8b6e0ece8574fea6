# docs/deploy.md explains how these fit together.

# Built from deploy/docker/Dockerfile. There is no default.
image:
  repository: ""
  tag: "" # The chart's appVersion, if empty.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# A hub id, which may have a tag as in owner/name:Q4_K_M; or a folder or GGUF file from extraVolumes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
revision: ""
servedModelName: ""
# int8, int4 or fp8 quantises a 16-bit model as it loads. A quantised model needs no setting.
quantization: none
# With int8 or fp8, the KV pool holds nearly twice the tokens.
kvCacheDtype: auto
# More flags for `cistern serve`, as in ["--max-model-len=8192"].
extraArgs: []
# Use "::" in a cluster with IPv6.
host: 0.0.0.0

replicas: 1
# The Deployment's. Its default starts a new pod first, which needs spare GPUs.
strategy: {}

# These are for each pod that computes. Without a GPU, it is one rank on the CPU.
gpus: 0
resources:
  limits:
    cpu: 2
    # The server plans inside this limit. On the CPU, the KV pool is what remains of it, but with
    # multiNode it is set by --kv-cache-tokens.
    memory: 2Gi
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""

# Makes each replica a LeaderWorkerSet group: a pod for the scheduler, and workerPods that compute.
multiNode:
  enabled: false
  workerPods: 2
  # What a worker may have on each GPU, as in 78GiB. The scheduler cannot see them.
  gpuMemory: ""
  # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between scheduler and workers.
  tlsSecret: ""
  # Keeps all but the release's own pods away from the workers.
  networkPolicy: true
  scheduler:
    resources:
      limits:
        cpu: 2
        memory: 1Gi
    nodeSelector: {}
    tolerations: []
    affinity: {}

# Where downloads go. With neither existingClaim nor size, each new pod downloads the model again.
cache:
  existingClaim: ""
  size: ""
  storageClass: ""
  # Of either claim. Unless it is ReadWriteMany, an update stops the old pod first.
  accessMode: ReadWriteOnce

# A Secret whose `token` is for gated and private models.
hubTokenSecret: ""

auth:
  # Clients need an API key, and the admin routes an admin key.
  enabled: true
  # With api-keys and admin-keys, a key a line, and for multiNode a worker-token. If empty, the
  # chart makes random ones and keeps them through upgrades.
  existingSecret: ""

tls:
  # With tls.crt and tls.key, for both ports.
  secret: ""
  # Clients need a certificate that the Secret's ca.crt has signed.
  mutual: false

service:
  type: ClusterIP
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

# For the download. Loading, and waiting for worker pods, have no limit.
startupSeconds: 1800
# From a pod's deletion until SIGTERM, so that traffic has moved away.
preStopSeconds: 5
# From SIGTERM until requests that are still live get an error.
drainSeconds: 25

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs an adapter that offers num_requests_waiting as a custom metric of pods.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingRequests: 4 # The target, for each replica.
  behavior: {}

metrics:
  prefix: cistern_
  # For the Prometheus Operator. Without it, pods get prometheus.io/ annotations.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
    tlsConfig: {} # With tls.secret, the default trusts its ca.crt for the Service's name.
  # A PrometheusRule with files/alerts.yaml. It needs the ServiceMonitor.
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap with files/dashboard.json, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# These are for every pod.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podLabels: {}
podAnnotations: {}
priorityClassName: ""
serviceAccountName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
