{{- $name := include "interceptor.name" . }}
# `helm uninstall` prints the names of what it keeps, and nothing else of a chart's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-hooks-stay-on-nodes.describe-this-to-clear-them
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
    app.kubernetes.io/component: leftovers
  {{- if not (or .Values.detach (eq (toString .Values.onUninstall) "detach")) }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
data:
  README: |
    Removing Interceptor's agents leaves its hooks, its boot guard and its record on each node.
    Pods there get no credentials, and cannot reach the node's role. To clear the nodes, and this notice:

      helm -n {{ .Release.Namespace }} install {{ .Release.Name }} CHART -f YOUR-VALUES --set detach=true --wait
      helm -n {{ .Release.Namespace }} uninstall {{ .Release.Name }}
