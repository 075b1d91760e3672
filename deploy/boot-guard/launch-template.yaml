#cloud-config
# A part of a launch template's user data, for an image that has no interceptor binary.
# It adds the same rules as `interceptor guard`, and bootcmd runs at every boot, before the kubelet.
bootcmd:
  - ip -4 rule add priority 7 to 169.254.169.254 nop protocol kernel
  - ip -4 rule add priority 5 to 169.254.169.254 iif lo goto 7 protocol kernel
  - ip -4 rule add priority 6 to 169.254.169.254 prohibit protocol kernel
  - ip -6 rule add priority 7 to fd00:ec2::254 nop protocol kernel
  - ip -6 rule add priority 5 to fd00:ec2::254 iif lo goto 7 protocol kernel
  - ip -6 rule add priority 6 to fd00:ec2::254 prohibit protocol kernel
