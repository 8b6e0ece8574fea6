{{- with .Values.metrics.alerts }}
{{- if .enabled }}
{{- $ours := printf "namespace=%q, job=%q" $.Release.Namespace (include "cistern.name" $) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "cistern.name" $ }}
  {{- include "cistern.metadata" $ | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get "files/alerts.yaml" | replace "cistern_" $.Values.metrics.prefix
        | replace `job="cistern"` $ours | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- end }}
