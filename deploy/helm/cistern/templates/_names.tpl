{{/* Short enough for what a LeaderWorkerSet and its StatefulSets append. */}}
{{- define "cistern.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (regexMatch "^cistern|^[a-z].*cistern" $name) }}{{ $name = print "cistern-" $name }}{{ end -}}
{{- if gt (len $name) 40 }}{{ $name = print (trunc 31 $name) "-" (sha256sum $name | trunc 8) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* Of the LeaderWorkerSet, and so of the headless Service that its controller makes. */}}
{{- define "cistern.groupName" -}}
{{ include "cistern.name" . }}-group
{{- end }}

{{- define "cistern.secretName" -}}
{{ .Values.auth.existingSecret | default (include "cistern.name" .) }}
{{- end }}

{{- define "cistern.releaseLabels" -}}
app.kubernetes.io/name: cistern
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cistern.serverLabels" -}}
{{ include "cistern.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "cistern.workerLabels" -}}
{{ include "cistern.releaseLabels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{/* Ends in the labels, so that a caller can add to them. */}}
{{- define "cistern.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "cistern.releaseLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
