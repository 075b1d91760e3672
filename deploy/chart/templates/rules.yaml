{{- if include "interceptor.hasRuleBook" . }}
{{- $agent := include "interceptor.name" . }}
{{- $name := printf "%s-rules" $agent }}
# Agents and servers watch it. Whoever may write it can give any pod any role.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
    app.kubernetes.io/component: rules
    interceptor/rules: {{ $agent }}
data:
  rules.yaml: |
    {{- include "interceptor.rulesFile" . | nindent 4 }}
{{- if .Values.rbac.create }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
rules:
  # Other sources have names of their own, and RBAC cannot go by a label.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $agent }}, namespace: {{ .Release.Namespace }}}
  - {kind: ServiceAccount, name: {{ $agent }}-server, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
