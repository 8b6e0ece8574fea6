{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "cistern.name" . }}
  {{- include "cistern.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  # Workers count too: without one, its whole group pauses.
  selector:
    matchLabels:
      {{- include "cistern.releaseLabels" . | nindent 6 }}
{{- end }}
