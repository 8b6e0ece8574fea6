{{- include "cistern.check" . }}
{{- if not .Values.multiNode.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "cistern.name" . }}
  {{- include "cistern.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  {{- if .Values.strategy }}
  strategy: {{ toJson .Values.strategy }}
  {{- else if and (or .Values.cache.size .Values.cache.existingClaim) (ne .Values.cache.accessMode "ReadWriteMany") }}
  # A new pod on another node could not mount the cache until the old one had gone.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "cistern.serverLabels" . | nindent 6 }}
  template:
    {{- include "cistern.serverPod" . | nindent 4 }}
{{- end }}
