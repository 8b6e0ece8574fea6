{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "cistern.name" $ }}
  {{- include "cistern.metadata" $ | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "cistern.serverLabels" $ | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .interval }}
      {{- if $.Values.tls.secret }}
      scheme: https
      tlsConfig:
        {{- if .tlsConfig }}
        {{- toYaml .tlsConfig | nindent 8 }}
        {{- else }}
        serverName: {{ include "cistern.name" $ }}.{{ $.Release.Namespace }}.svc
        ca:
          secret: {name: {{ quote $.Values.tls.secret }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
