# Made from the chart by `cargo xtask manifests`. Set the image before you apply it.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: interceptor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
---
# `helm uninstall` prints the names of what it keeps, and nothing else of a chart's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: interceptor-hooks-stay-on-nodes.describe-this-to-clear-them
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
    app.kubernetes.io/component: leftovers
  annotations:
data:
  README: |
    Removing Interceptor's agents leaves its hooks, its boot guard and its record on each node.
    Pods there get no credentials, and cannot reach the node's role. To clear the nodes, and this notice:
      helm -n kube-system install interceptor CHART -f YOUR-VALUES --set detach=true --wait
      helm -n kube-system uninstall interceptor
---
# Agents and servers watch it. Whoever may write it can give any pod any role.
apiVersion: v1
kind: ConfigMap
metadata:
  name: interceptor-rules
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
    app.kubernetes.io/component: rules
    interceptor/rules: interceptor
data:
  rules.yaml: |
    rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: interceptor
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For takeoverLabel. The agents that are being replaced need it after that is removed.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: interceptor
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: interceptor}
subjects:
  - {kind: ServiceAccount, name: interceptor, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: interceptor-rules
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
rules:
  # Other sources have names of their own, and RBAC cannot go by a label.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: interceptor-rules
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: interceptor-rules}
subjects:
  - {kind: ServiceAccount, name: interceptor, namespace: kube-system}
  - {kind: ServiceAccount, name: interceptor-server, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: interceptor
  namespace: kube-system
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: interceptor
      app.kubernetes.io/instance: interceptor
      app.kubernetes.io/component: agent
  # The new agent starts beside the old one. A declared port would keep it from being scheduled.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: interceptor
        app.kubernetes.io/instance: interceptor
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: interceptor
      priorityClassName: "system-node-critical"
      hostNetwork: true
      # To enter pods' network namespaces.
      hostPID: true
      # The cluster's DNS may need credentials before it works.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - hybrid
                - auto
      containers:
        - name: agent
          image: "interceptor:0.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - "--listener-port=61169"
            - "--metrics-address=:9169"
            - "--startup-spread=10s"
            - "--profile=default"
            - --exempt=namespace=kube-system,service-account=interceptor-server
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: SERVICE_ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
            - {name: INTERCEPTOR_RELEASE, value: $(POD_NAMESPACE)/$(SERVICE_ACCOUNT)}
            - {name: INTERCEPTOR_RULES, value: kube-system/interceptor-rules}
            - {name: INTERCEPTOR_RULE_SOURCES, value: "true"}
            - {name: INTERCEPTOR_CGROUP_MOUNT, value: /host/cgroup}
            - {name: INTERCEPTOR_BPF_MOUNT, value: /host/bpf}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 20m
              memory: 48Mi
          readinessProbe:
            exec: {command: [interceptor, ready, --wait=4s]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 2
          livenessProbe:
            exec: {command: [interceptor, alive]}
            periodSeconds: 30
            timeoutSeconds: 15
            initialDelaySeconds: 30
          volumeMounts:
            - {name: run, mountPath: /run/interceptor}
            - {name: bpf, mountPath: /host/bpf}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - {name: run, hostPath: {path: /run/interceptor, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pod-logs, hostPath: {path: /var/log/pods, type: DirectoryOrCreate}}
---
# Accounts in kube-system share a queue with the scheduler. A fleet's lists of pods must not crowd it out.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: interceptor
  labels:
    app.kubernetes.io/name: interceptor
    app.kubernetes.io/instance: interceptor
    app.kubernetes.io/version: "0.3.0"
spec:
  # Before kube-system-service-accounts, which has 900.
  matchingPrecedence: 850
  priorityLevelConfiguration: {name: workload-low}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: interceptor, namespace: kube-system}}
      resourceRules:
        - {apiGroups: [""], resources: [pods], verbs: [list], clusterScope: true}
