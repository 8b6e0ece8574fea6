{{- if and .Values.multiNode.enabled .Values.multiNode.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "cistern.name" . }}-workers
  {{- include "cistern.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cistern.workerLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "cistern.serverLabels" . | nindent 14 }}
      ports:
        {{- range until (include "cistern.ranksInPod" . | int) }}
        - port: {{ add (include "cistern.firstWorkerPort" $) . }}
        {{- end }}
    # Gloo and NCCL listen on ports that the kernel picks.
    - from:
        - podSelector:
            matchLabels:
              {{- include "cistern.workerLabels" . | nindent 14 }}
{{- end }}
