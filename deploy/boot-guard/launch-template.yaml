#cloud-config
# A part of a launch template's user data, for an image that has no interceptor binary.
# It does the same as `interceptor guard`, and bootcmd runs at every boot, before the kubelet.
bootcmd:
  - ip xfrm policy update dst 169.254.169.254 dir fwd action block
  - ip xfrm policy update dst fd00:ec2::254 dir fwd action block
