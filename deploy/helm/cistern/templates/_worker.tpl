{{/* A pod of a group that holds ranks. */}}

{{/* Of the pod's first rank. The others follow. */}}
{{- define "cistern.firstWorkerPort" }}7000{{ end }}

{{/* A group's worker pods are named after its leader, and counted from 1. */}}
{{- define "cistern.workerAddresses" -}}
{{- $domain := print (include "cistern.groupName" .) "." .Release.Namespace -}}
{{- $addresses := list -}}
{{- range $pod := until (int .Values.multiNode.workerPods) -}}
  {{- range $rank := until (include "cistern.ranksInPod" $ | int) -}}
    {{- $port := add (include "cistern.firstWorkerPort" $) $rank -}}
    {{- $addresses = append $addresses (printf "$(POD_NAME)-%d.%s:%d" (add1 $pod) $domain $port) -}}
  {{- end -}}
{{- end -}}
{{- join "," $addresses -}}
{{- end }}

{{- define "cistern.workerPod" -}}
{{- $tlsSecret := .Values.multiNode.tlsSecret -}}
{{- $pod := dict "root" . "sizing" .Values "gpus" (int .Values.gpus) "keys" (list "worker-token")
                 "tls" (dict "worker-tls" $tlsSecret) -}}
{{- $port := include "cistern.firstWorkerPort" . -}}
metadata:
  labels: {{ merge (include "cistern.workerLabels" . | fromYaml) .Values.podLabels | toJson }}
  annotations: {{ toJson .Values.podAnnotations }}
spec:
  {{- include "cistern.podSettings" $pod | nindent 2 }}
  containers:
    - name: worker
      {{- include "cistern.containerSettings" $pod | nindent 6 }}
      {{- if .Values.gpus }}
      command:
        - bash
        - -c
        - |
          {{- .Files.Get "files/run-ranks.sh" | trim | nindent 10 }}
        - run-ranks
        - {{ int .Values.gpus | quote }}
        - {{ quote $port }}
      {{- else }}
      command: [cistern-worker, "--listen=0.0.0.0:{{ $port }}"]
      {{- end }}
      args:
        - --collective-host=$(POD_IP)
        - --token-file=/etc/cistern/keys/worker-token
        {{- if $tlsSecret }}
        - --tls-cert=/etc/cistern/worker-tls/tls.crt
        - --tls-key=/etc/cistern/worker-tls/tls.key
        - --tls-client-ca=/etc/cistern/worker-tls/ca.crt
        {{- end }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        {{- with .Values.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        {{- range until (include "cistern.ranksInPod" . | int) }}
        - {name: rank-{{ . }}, containerPort: {{ add $port . }}}
        {{- end }}
      startupProbe:
        tcpSocket: {port: rank-0}
        periodSeconds: 2
        failureThreshold: 60
      readinessProbe:
        tcpSocket: {port: rank-0}
      # The kernel accepts connections for a worker that is frozen, so connecting proves too little.
      livenessProbe:
        exec:
          command:
            - cistern-worker
            {{- range until (include "cistern.ranksInPod" . | int) }}
            - --ping={{ add $port . }}
            {{- end }}
        timeoutSeconds: 8
        failureThreshold: 6
      # A worker exits at once on SIGTERM, so it first waits for a scheduler that is draining.
      lifecycle:
        preStop:
          sleep: {seconds: {{ include "cistern.shutdownSeconds" . }}}
{{- end }}
