# Values for one model over two nodes with eight GPUs each. It needs the LeaderWorkerSet controller.
model: meta-llama/Llama-3.1-405B-Instruct
hubTokenSecret: hub-token
startupSeconds: 14400
gpus: 8
resources:
  limits: {cpu: 16, memory: 16Gi}
multiNode:
  enabled: true
  workerPods: 2
  gpuMemory: 78GiB
  scheduler:
    resources:
      limits: {cpu: 4, memory: 2Gi}
cache: {size: 1Ti, accessMode: ReadWriteMany}
