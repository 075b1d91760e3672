{{- if .Values.rbac.reader }}
{{- $agent := include "interceptor.name" . }}
{{- $name := printf "%s-reader" $agent }}
{{- $labels := include "interceptor.labels" . }}
# What the reading commands list. Bind it with a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods, namespaces, nodes, serviceaccounts, replicationcontrollers, events], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
---
# To ask the agents. Its exec would be root on every node, were it not for the policy below.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  # No such resource exists. The policy knows this role's holders by it.
  - {apiGroups: [interceptor], resources: [readers], verbs: [be]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
  variables:
    # Whoever may create pods beside the agents is root on the nodes already.
    - name: isReader
      expression: >-
        authorizer.group('interceptor').resource('readers').namespace(request.namespace).check('be').allowed()
        && !authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
    - name: onlyReads
      expression: >-
        object.command == ['interceptor', 'ready']
        || size(object.command) == 3 && object.command[0] == 'interceptor' && object.command[1] == 'relay'
        && object.command[2].matches('^[{]"command":"(status|inventory|rules|holders|explain|tail|trace)"[,}]')
  validations:
    - message: the role {{ $name }} runs only Interceptor's reading commands
      reason: Forbidden
      expression: "!variables.isReader || request.name.startsWith('{{ $agent }}-') && variables.onlyReads"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
