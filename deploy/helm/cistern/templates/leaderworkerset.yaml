{{- if .Values.multiNode.enabled }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "cistern.groupName" . }}
  {{- include "cistern.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  # The leader is not ready until it has its workers.
  startupPolicy: LeaderCreated
  networkConfig:
    subdomainPolicy: Shared
  leaderWorkerTemplate:
    size: {{ add1 .Values.multiNode.workerPods }}
    # A worker pod restarts alone and rejoins, and the scheduler keeps its clients.
    restartPolicy: None
    leaderTemplate:
      {{- include "cistern.serverPod" . | nindent 6 }}
    workerTemplate:
      {{- include "cistern.workerPod" . | nindent 6 }}
{{- end }}
