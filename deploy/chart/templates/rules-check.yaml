{{- /* A template cannot check the rules' own templates, so a pod of the new image does, before anything changes. */}}
{{- if and (include "interceptor.rules" . | fromJsonArray) (not .Values.detach) }}
{{- $name := printf "%s-check" (include "interceptor.name" .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
data:
  rules.yaml: |
    {{- include "interceptor.rulesFile" . | nindent 4 }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "interceptor.labels" . | fromYaml) (include "interceptor.podLabels" . | fromYaml) | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
    {{- with .Values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 120
  automountServiceAccountToken: false
  enableServiceLinks: false
  priorityClassName: {{ .Values.priorityClassName | quote }}
  # The CNI may be waiting for these very rules.
  hostNetwork: true
  dnsPolicy: Default
  tolerations:
    {{- include "interceptor.hookTolerations" . | nindent 4 }}
  nodeSelector: {{ toJson .Values.nodeSelector }}
  affinity: {{- include "interceptor.affinity" . | nindent 4 }}
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  containers:
    - name: check
      {{- include "interceptor.image" . | nindent 6 }}
      args: [check-rules, /rules/rules.yaml]
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{ toJson .Values.resources }}
      securityContext: {{- include "interceptor.unprivileged" . | nindent 8 }}
      volumeMounts:
        - {name: rules, mountPath: /rules, readOnly: true}
  volumes:
    - {name: rules, configMap: {name: {{ $name }}}}
{{- end }}
