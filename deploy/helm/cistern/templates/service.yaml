apiVersion: v1
kind: Service
metadata:
  name: {{ include "cistern.name" . }}
  {{- include "cistern.metadata" . | nindent 2 }}
    app.kubernetes.io/component: server
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "cistern.serverLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ if .Values.tls.secret }}https{{ else }}http{{ end }}
    - name: grpc
      port: {{ int .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secret }}https{{ else }}kubernetes.io/h2c{{ end }}
