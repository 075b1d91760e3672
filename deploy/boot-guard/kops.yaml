# For the spec of a kOps Cluster or InstanceGroup. IMAGE is the one that you pushed.
# kOps runs the hook with the host's network, before the kubelet.
hooks:
  - name: interceptor-guard.service
    before: [kubelet.service]
    execContainer:
      image: IMAGE
      command: [/bin/interceptor, guard]
