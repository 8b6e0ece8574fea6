#!/usr/bin/env bash
# example.sh [HOST:PORT]: generates, scores and reads the status, as JSON. grpcurl learns the proto
# from the server, by reflection.
set -euo pipefail
server=${1:-127.0.0.1:50051}

grpcurl -plaintext -d '{
  "chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
  "sampling": {"max_tokens": 16, "temperature": 0}
}' "$server" cistern.v1.InferenceService/Generate

grpcurl -plaintext -d '{"text": "The sky is blue."}' "$server" cistern.v1.InferenceService/Score

grpcurl -plaintext -emit-defaults "$server" cistern.v1.AdminService/GetStatus
