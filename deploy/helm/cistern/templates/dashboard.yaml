{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
{{- $dashboard := $.Files.Get "files/dashboard.json" | replace "cistern_" $.Values.metrics.prefix | fromJson }}
{{- /* Grafana needs each release's copy to have a title and an id of its own. */}}
{{- $release := print $.Release.Namespace "/" $.Release.Name }}
{{- $_ := set $dashboard "title" (printf "Cistern (%s)" $release) }}
{{- $_ = set $dashboard "uid" (sha1sum $release) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "cistern.name" $ }}-dashboard
  {{- include "cistern.metadata" $ | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{ $.Release.Namespace }}-{{ include "cistern.name" $ }}.json: {{ toJson $dashboard | quote }}
{{- end }}
{{- end }}
