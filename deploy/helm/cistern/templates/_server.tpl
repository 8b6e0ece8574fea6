{{/* The pod that runs `cistern serve`: alone in a Deployment, or as the leader of a group. */}}

{{- define "cistern.serverPod" -}}
{{- $group := .Values.multiNode -}}
{{- $pod := dict "root" . "sizing" .Values "gpus" (int .Values.gpus)
                 "keys" (ternary (list "api-keys" "admin-keys") list .Values.auth.enabled)
                 "tls" (dict "tls" .Values.tls.secret) -}}
{{- if $group.enabled }}
  {{- $_ := set $pod "sizing" $group.scheduler }}
  {{- $_ = set $pod "gpus" 0 }}
  {{- $_ = set $pod "keys" (append $pod.keys "worker-token") }}
  {{- $_ = set $pod.tls "worker-tls" $group.tlsSecret }}
{{- end }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.secret) -}}
metadata:
  labels: {{ merge (include "cistern.serverLabels" . | fromYaml) .Values.podLabels | toJson }}
  {{- $annotations := deepCopy .Values.podAnnotations }}
  {{- if not .Values.metrics.serviceMonitor.enabled }}
  {{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000"
                                     "prometheus.io/path" "/metrics"
                                     "prometheus.io/scheme" (lower $scheme)) }}
  {{- end }}
  annotations: {{ toJson $annotations }}
spec:
  {{- include "cistern.podSettings" $pod | nindent 2 }}
  containers:
    - name: cistern
      {{- include "cistern.containerSettings" $pod | nindent 6 }}
      command: [cistern, serve]
      args:
        {{- range include "cistern.serverArgs" . | splitList "\n" | compact }}
        - {{ quote . }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
      env:
        - {name: HF_HOME, value: /cache}
        {{- with .Values.hubTokenSecret }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote . }}, key: token}
        {{- end }}
        {{- if $group.enabled }}
        - name: POD_NAME
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        {{- end }}
        {{- with .Values.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 50051}
      # The ports open once the model has been downloaded. A server that is loading, asleep or
      # getting its workers back is alive but not ready.
      startupProbe:
        httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
      readinessProbe:
        httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 2
      livenessProbe:
        httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      {{- with .Values.preStopSeconds }}
      lifecycle:
        preStop:
          sleep: {seconds: {{ int . }}}
      {{- end }}
{{- end }}

{{/* One a line. There is no --memory: the server reads the container's limit. */}}
{{- define "cistern.serverArgs" }}
{{ .Values.model }}
--host={{ .Values.host }}
--drain-timeout={{ int .Values.drainSeconds }}
--metrics-prefix={{ .Values.metrics.prefix }}
--device={{ if .Values.gpus }}cuda{{ else }}cpu{{ end }}
{{ with .Values.revision }}--revision={{ . }}{{ end }}
{{ with .Values.servedModelName }}--served-model-name={{ . }}{{ end }}
{{ with .Values.quantization }}{{ if ne . "none" }}--quantization={{ . }}{{ end }}{{ end }}
{{ with .Values.kvCacheDtype }}{{ if ne . "auto" }}--kv-cache-dtype={{ . }}{{ end }}{{ end }}
{{- if .Values.auth.enabled }}
--api-key-file=/etc/cistern/keys/api-keys
--admin-key-file=/etc/cistern/keys/admin-keys
{{- end }}
{{- if .Values.tls.secret }}
--tls-cert=/etc/cistern/tls/tls.crt
--tls-key=/etc/cistern/tls/tls.key
{{ if .Values.tls.mutual }}--tls-client-ca=/etc/cistern/tls/ca.crt{{ end }}
{{- end }}
{{- if .Values.multiNode.enabled }}
--workers={{ include "cistern.workerAddresses" . }}
--worker-token-file=/etc/cistern/keys/worker-token
{{ if .Values.gpus }}--gpu-memory={{ .Values.multiNode.gpuMemory }}{{ end }}
{{- if .Values.multiNode.tlsSecret }}
--worker-tls-cert=/etc/cistern/worker-tls/tls.crt
--worker-tls-key=/etc/cistern/worker-tls/tls.key
--worker-tls-ca=/etc/cistern/worker-tls/ca.crt
{{- end }}
{{- else if .Values.gpus }}
--tensor-parallel-size={{ int .Values.gpus }}
{{- end }}
{{- end }}
