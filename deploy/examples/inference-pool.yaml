# Puts the replicas of a release behind the Gateway API Inference Extension, which sends each request
# to a replica with a short queue, free blocks or its prefix in the cache.
#
# It is for a release called "cistern" with `metrics.prefix: "vllm:"` and no TLS. The Gateway and the
# endpoint picker are yours to install, under the names below.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: cistern
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cistern
      app.kubernetes.io/instance: cistern
      app.kubernetes.io/component: server
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: cistern-epp
    port:
      number: 9002
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: cistern
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: cistern}
      timeouts:
        request: 0s # A stream may be long.
