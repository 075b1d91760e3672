# For the spec of a kOps Cluster or InstanceGroup. It adds the same rules as `interceptor guard`, and needs no image.
# It is a step of the kubelet's own start, so the kubelet does not start if it fails.
fileAssets:
  - name: interceptor-guard
    path: /etc/systemd/system/kubelet.service.d/interceptor-guard.conf
    content: |
      [Service]
      ExecStartPre=/bin/sh -ec "ip -4 rule show priority 7 | grep -q 169.254.169.254 || ip -4 rule add priority 7 to 169.254.169.254 nop protocol kernel"
      ExecStartPre=/bin/sh -ec "ip -4 rule show priority 5 | grep -q 169.254.169.254 || ip -4 rule add priority 5 to 169.254.169.254 iif lo goto 7 protocol kernel"
      ExecStartPre=/bin/sh -ec "ip -4 rule show priority 6 | grep -q 169.254.169.254 || ip -4 rule add priority 6 to 169.254.169.254 prohibit protocol kernel"
      ExecStartPre=/bin/sh -ec "test -d /proc/sys/net/ipv6 || exit 0; ip -6 rule show priority 7 | grep -q fd00:ec2::254 || ip -6 rule add priority 7 to fd00:ec2::254 nop protocol kernel"
      ExecStartPre=/bin/sh -ec "test -d /proc/sys/net/ipv6 || exit 0; ip -6 rule show priority 5 | grep -q fd00:ec2::254 || ip -6 rule add priority 5 to fd00:ec2::254 iif lo goto 7 protocol kernel"
      ExecStartPre=/bin/sh -ec "test -d /proc/sys/net/ipv6 || exit 0; ip -6 rule show priority 6 | grep -q fd00:ec2::254 || ip -6 rule add priority 6 to fd00:ec2::254 prohibit protocol kernel"
