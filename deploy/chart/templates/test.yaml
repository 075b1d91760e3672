{{- /* A node in standby does not answer, and is not meant to. */}}
{{- if not (or .Values.audit .Values.takeoverLabel .Values.detach) }}
{{- /* A profile leaves the node's role to hostNetwork pods, as its tool did. */}}
{{- range $onHost := ternary (list false true) (list false) (eq .Values.profile "default") }}
{{- with $ }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "interceptor.name" . }}-test{{ if $onHost }}-host{{ end }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  hostNetwork: {{ $onHost }}
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  tolerations: {{ toJson .Values.tolerations }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  affinity: {{- include "interceptor.affinity" . | nindent 4 }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  containers:
    - name: test
      {{- include "interceptor.image" . | nindent 6 }}
      args: [self-test]
      securityContext: {{- include "interceptor.unprivileged" . | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}
