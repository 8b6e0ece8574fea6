apiVersion: v2
name: cistern
description: An LLM inference server that stays inside its pod's memory limit
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # For preStop's sleep.
