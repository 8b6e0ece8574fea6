{{/* What the server's pods and the workers' have in common. */}}

{{- define "cistern.ranksInPod" -}}
{{ max 1 .Values.gpus }}
{{- end }}

{{/* Requests stop arriving, then the live ones finish. */}}
{{- define "cistern.shutdownSeconds" -}}
{{ add .Values.preStopSeconds .Values.drainSeconds }}
{{- end }}

{{/*
The templates below take a dict:
  root    the chart's context
  sizing  the values that have this pod's resources, nodeSelector, tolerations and affinity
  gpus    how many it has
  keys    the entries of the Secret that it may read
  tls     names of Secrets with certificates, by the name of their volume
*/}}

{{- define "cistern.podSettings" -}}
{{- $values := .root.Values -}}
terminationGracePeriodSeconds: {{ add (include "cistern.shutdownSeconds" .root) 10 }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- $optional := merge (pick .sizing "nodeSelector" "tolerations" "affinity" "runtimeClassName")
                       (pick $values "priorityClassName" "serviceAccountName") }}
{{- range $name, $value := $optional }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
volumes:
  - name: tmp
    emptyDir: {}
  - name: cache
    {{- if or $values.cache.existingClaim $values.cache.size }}
    persistentVolumeClaim:
      claimName: {{ $values.cache.existingClaim | default (include "cistern.name" .root) | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- if .gpus }}
  # It counts against the memory limit, so it is no larger than the plan allows NCCL.
  - name: shm
    emptyDir:
      medium: Memory
      sizeLimit: {{ mul 128 .gpus }}Mi
  {{- end }}
  {{- with .keys }}
  - name: keys
    secret:
      secretName: {{ include "cistern.secretName" $.root | quote }}
      items:
        {{- range . }}
        - {key: {{ . }}, path: {{ . }}}
        {{- end }}
  {{- end }}
  {{- range $name, $secret := .tls }}
  {{- if $secret }}
  - name: {{ $name }}
    secret:
      secretName: {{ quote $secret }}
  {{- end }}
  {{- end }}
  {{- with $values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "cistern.containerSettings" -}}
{{- $values := .root.Values -}}
{{- $resources := deepCopy .sizing.resources -}}
{{- if .gpus }}{{ $_ := set $resources.limits "nvidia.com/gpu" .gpus }}{{ end -}}
image: {{ print $values.image.repository ":" ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
resources: {{ toJson $resources }}
securityContext: {{ toJson $values.securityContext }}
# A plan that does not fit is then explained by `kubectl describe pod`.
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: cache, mountPath: /cache}
  {{- if .gpus }}
  - {name: shm, mountPath: /dev/shm}
  {{- end }}
  {{- if .keys }}
  - {name: keys, mountPath: /etc/cistern/keys, readOnly: true}
  {{- end }}
  {{- range $name, $secret := .tls }}
  {{- if $secret }}
  - {name: {{ $name }}, mountPath: /etc/cistern/{{ $name }}, readOnly: true}
  {{- end }}
  {{- end }}
  {{- with $values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}
