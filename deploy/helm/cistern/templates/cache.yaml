{{- with .Values.cache }}
{{- if .size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "cistern.name" $ }}
  {{- include "cistern.metadata" $ | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .size }}
{{- end }}
{{- end }}
