apiVersion: v2
name: interceptor
description: Per-pod AWS credentials at the EC2 metadata address, by cgroup ID
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
keywords: [aws, iam, imds, ebpf, kube2iam, kiam]
