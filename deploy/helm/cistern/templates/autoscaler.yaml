{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "cistern.name" $ }}
  {{- include "cistern.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef:
    {{- if $.Values.multiNode.enabled }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "cistern.groupName" $ }}
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "cistern.name" $ }}
    {{- end }}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: {{ print $.Values.metrics.prefix "num_requests_waiting" | quote }}
        target:
          type: AverageValue
          averageValue: {{ quote .waitingRequests }}
  {{- with .behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
