{{- if and (or .Values.auth.enabled .Values.multiNode.enabled) (not .Values.auth.existingSecret) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "cistern.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "cistern.name" . }}
  {{- include "cistern.metadata" . | nindent 2 }}
data:
  {{- range list "api-keys" "admin-keys" "worker-token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 40 | b64enc) $installed | quote }}
  {{- end }}
{{- end }}
