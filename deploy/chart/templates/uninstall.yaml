{{- /* The pods that clear the nodes. The Job below makes them, since a hook cannot wait for a DaemonSet. */}}
{{- define "interceptor.detachSet" }}
{{- $agent := include "interceptor.name" . }}
{{- $name := printf "%s-detach" $agent }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: {{ $name }}}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: {{ $name }}
        {{- with include "interceptor.podLabels" . }}{{ nindent 8 . }}{{ end }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      hostNetwork: true
      # To reach the boot guard, among the host's files.
      hostPID: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{- include "interceptor.affinity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: detach
          {{- include "interceptor.image" . | nindent 10 }}
          args: [detach, --stay]
          env:
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: INTERCEPTOR_RELEASE, value: {{ .Release.Namespace }}/{{ $agent }}}
            - {name: INTERCEPTOR_BPF_MOUNT, value: /host/bpf}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            exec: {command: [interceptor, ready, --wait=4s]}
            periodSeconds: 1
            timeoutSeconds: 10
          volumeMounts:
            - {name: run, mountPath: /run/interceptor}
            - {name: bpf, mountPath: /host/bpf}
      volumes:
        - {name: run, hostPath: {path: /run/interceptor, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
{{- end }}

{{- define "interceptor.hookMetadata" -}}
name: {{ include "interceptor.name" .root }}-detach
labels:
  {{- include "interceptor.labels" .root | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote .weight }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{- if eq (.Values.onUninstall | default "keep") "detach" }}
{{- $name := printf "%s-detach" (include "interceptor.name" .) }}
{{- $seconds := .Values.uninstallTimeoutSeconds | default 90 | int }}
{{- $first := include "interceptor.hookMetadata" (dict "root" . "weight" 0) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $first | nindent 2 }}
  namespace: {{ .Release.Namespace }}
{{- if .Values.rbac.create }}
{{- range $kind := ternary (list "Role" "ClusterRole") (list "Role") (not (empty .Values.startupTaint)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- $first | nindent 2 }}
{{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [create]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
{{- else }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- $first | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}
{{- end }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "interceptor.hookMetadata" (dict "root" . "weight" 1) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
  namespace: {{ .Release.Namespace }}
spec:
  # For a pod that cannot start. One that runs ends by itself, and always succeeds.
  activeDeadlineSeconds: {{ add $seconds 60 }}
  backoffLimit: 0
  template:
    metadata:
      labels: {{ include "interceptor.podLabels" . | fromYaml | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # The CNI may have lost its credentials with the agents.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations:
        {{- include "interceptor.hookTolerations" . | nindent 8 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{- include "interceptor.affinity" . | nindent 8 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: uninstall
          {{- include "interceptor.image" . | nindent 10 }}
          args:
            - uninstall
            {{- include "interceptor.flags" (dict "timeout" (printf "%ds" $seconds) "startup-taint" .Values.startupTaint "api-server" .Values.apiServer) | trim | nindent 12 }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - name: INTERCEPTOR_DAEMON_SET
              value: {{ include "interceptor.detachSet" . | fromYaml | toJson | quote }}
          securityContext: {{- include "interceptor.unprivileged" . | nindent 12 }}
{{- end }}
