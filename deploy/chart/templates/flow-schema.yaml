{{- if .Values.rbac.create }}
{{- $name := include "interceptor.name" . }}
# Accounts in kube-system share a queue with the scheduler. A fleet's lists of pods must not crowd it out.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ $name }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  # Before kube-system-service-accounts, which has 900.
  matchingPrecedence: 850
  priorityLevelConfiguration: {name: workload-low}
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - {kind: ServiceAccount, serviceAccount: {name: {{ $name }}, namespace: {{ .Release.Namespace }}}}
      resourceRules:
        - {apiGroups: [""], resources: [pods], verbs: [list], clusterScope: true}
{{- end }}
