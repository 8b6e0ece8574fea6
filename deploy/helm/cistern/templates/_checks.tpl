{{/* What values.schema.json cannot say, or not in words that help. */}}
{{- define "cistern.check" -}}
{{- $group := .Values.multiNode }}
{{- $cache := .Values.cache }}
{{- if not .Values.image.repository }}
  {{- fail "set image.repository to an image that you have built from deploy/docker/Dockerfile" }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
  {{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .Values.metrics.alerts.enabled (not .Values.metrics.serviceMonitor.enabled) }}
  {{- fail "metrics.alerts needs metrics.serviceMonitor" }}
{{- end }}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas is over autoscaling.maxReplicas" }}
{{- end }}
{{- if and $cache.size $cache.existingClaim }}
  {{- fail "give cache.size or cache.existingClaim, not both" }}
{{- end }}
{{- $manyPods := or $group.enabled .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}
{{- if and $manyPods $cache.size (ne $cache.accessMode "ReadWriteMany") }}
  {{- fail "several pods share the cache, so cache.accessMode must be ReadWriteMany" }}
{{- end }}
{{- if $group.enabled }}
  {{- if not (or $cache.size $cache.existingClaim (hasPrefix "/" .Values.model)) }}
    {{- fail "with multiNode the workers read what the scheduler downloads: set cache.size or cache.existingClaim, or mount the model's folder" }}
  {{- end }}
  {{- if and .Values.gpus (not $group.gpuMemory) }}
    {{- fail "multiNode with gpus needs multiNode.gpuMemory, as in 78GiB" }}
  {{- end }}
  {{- /* A worker checks its limit against its own buffers, not against what CUDA and NCCL take. */}}
  {{- $neededGi := mul 2 .Values.gpus }}
  {{- if lt (include "cistern.mebibytes" .Values.resources.limits.memory | int) (mul 1024 $neededGi) }}
    {{- fail (printf "a worker pod needs 2Gi for each GPU: set resources.limits.memory to %dGi or more" $neededGi) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Of a size that the schema has accepted. */}}
{{- define "cistern.mebibytes" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- divf (mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[A-Za-z]+$" .))) 1048576 | int -}}
{{- end }}
