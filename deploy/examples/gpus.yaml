# Values for replicas that each split a model over the four GPUs of one node, with the Prometheus
# Operator's monitoring and more replicas when requests wait.
model: Qwen/Qwen2.5-72B-Instruct
gpus: 4
resources:
  limits: {cpu: 8, memory: 8Gi}
cache: {size: 200Gi, accessMode: ReadWriteMany}
autoscaling: {enabled: true}
metrics:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
