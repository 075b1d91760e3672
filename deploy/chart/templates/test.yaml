{{- /* A node in standby does not answer, and is not meant to. */}}
{{- if not (or .Values.audit .Values.takeoverLabel .Values.detach) }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "interceptor.name" . }}-test
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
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
