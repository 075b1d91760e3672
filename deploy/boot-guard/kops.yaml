# For the spec of a kOps Cluster or InstanceGroup. It does the same as `interceptor guard`, and needs no image.
# It is a step of the kubelet's own start, so the kubelet does not start if it fails.
fileAssets:
  - name: interceptor-guard
    path: /etc/systemd/system/kubelet.service.d/interceptor-guard.conf
    content: |
      [Service]
      ExecStartPre=/bin/sh -ec "ip xfrm policy update dst 169.254.169.254 dir fwd action block"
      ExecStartPre=/bin/sh -ec "test -d /proc/sys/net/ipv6 || exit 0; ip xfrm policy update dst fd00:ec2::254 dir fwd action block"
