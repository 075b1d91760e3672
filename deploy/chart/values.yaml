# docs/settings.md describes every value. An empty one leaves the choice to the profile.

image:
  # `cargo xtask publish` puts its own image here.
  repository: interceptor
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""
commonLabels: {}

# Only record who calls the real service. Start here, and read `interceptor inventory`.
audit: false
# eks or kops: its add-ons keep the node's role, if they have no other credentials.
platform: ""

# default, kube2iam or kiam
profile: default
baseRoleArn: ""
defaultRole: ""
clusterName: ""
# true or false. Without either, pods need a token where the instance requires one.
requireImdsv2: null
# Serve sandboxes and nested containers. See docs/sandboxes.md.
wire: true
# Let a container ask why it has no credentials, at 169.254.169.254/interceptor/explain.
podExplain: true
# Pods that keep the node's role, such as
#   - {namespace: kube-system, serviceAccount: aws-node}
#   - {namespace: kube-system, labels: {app: ebs-csi-node}}
#   - {static: true}
exempt: []
# Who gets what, with effect in seconds and no restart. See docs/rules.md. For example:
#   - {name: previews, match: {namespace: "preview-*", serviceAccount: app}, role: "preview/{namespace}"}
rules: []
# What `interceptor inventory --suggest` prints: `exempt` and `rules`, which are added to those above.
suggested: {}
# With false, only rules allow a role.
namespaceAnnotations: true

session:
  duration: ""
  name: ""
  tags: []
  sourceIdentity: ""
  policies: false
roleChaining: false
containerRoles: false

# The nodes are not on EC2. It needs sts.region. See docs/off-ec2.md.
offEc2: false
# Interceptor's own, instead of the node's role. Give one. With the server, only its pods get it.
credentials:
  # A Secret whose key `credentials` holds a file like ~/.aws/credentials.
  secret: ""
  # Such a file on each node, in a folder of its own, which something else renews.
  file: ""
  # A role that trusts the cluster's OIDC issuer.
  webIdentityRoleArn: ""

sts:
  region: ""
  endpoint: ""
  proxy: ""

# The API server's own URL, for clusters whose service IP needs a CNI that needs credentials.
apiServer: ""
watchPeriod: ""
startupSpread: 10s
takeoverLabel: ""
# Another release, as NAMESPACE/NAME, whose nodes this one may take.
takeFrom: ""
startupTaint: ""
# Namespaces, or "*", whose pods may lose their credentials in this one upgrade.
acceptLoss: []
# Replaces each agent with a pod that removes everything from its node.
detach: false
# With detach, `helm uninstall` clears every node, and pods regain the node's role.
onUninstall: keep
uninstallTimeoutSeconds: 90
listenerPort: 61169

log:
  level: ""
  format: ""

metrics:
  port: 9169
  podMonitor: false
  rules: false
  dashboard: false
  # Where you keep this project's docs folder. Each alert links to its row of failures.md there.
  manualUrl: ""
  labels: {}

# Flags for the agent and the server: a list, or a map as in kube2iam's chart.
extraArgs: null
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

resources:
  requests: {cpu: 20m, memory: 48Mi}
priorityClassName: system-node-critical
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
podLabels: {}
maxSurge: 10%

rbac:
  create: true
  # Without create: your own roles let the agents and the server list and watch their namespace's ConfigMaps.
  ruleSources: false
  # Make the roles NAME-reader, for the commands that only read. See docs/incidents.md.
  reader: false
serviceAccount:
  annotations: {}

server:
  enabled: false
  replicas: 2
  webIdentity: false
  assumeRoleArn: ""
  # A kubernetes.io/tls Secret to serve, instead of certificates that the server makes.
  tlsSecret: ""
  # Set it during a migration, where the old tool would keep the server from its node's role.
  hostNetwork: false
  port: 9610
  metricsPort: 9170
  extraArgs: []
  extraEnv: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  priorityClassName: system-cluster-critical
  # Choose nodes that run no untrusted pods. With neither this nor an affinity, it runs where the agents do.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  serviceAccount:
    annotations: {}
