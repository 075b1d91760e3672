{{- if .Values.server.enabled }}
{{- $agent := include "interceptor.name" . }}
{{- $name := printf "%s-server" $agent }}
{{- $server := .Values.server }}
{{- /* A hop limit of 1 keeps a pod with its own network from its node's role, and in an audit no agent relays to it. */}}
{{- $isAuditing := and .Values.audit (not $server.hostNetwork) (not .Values.offEc2) }}
{{- $onHost := or $server.hostNetwork $isAuditing }}
# The directory: each replica lists its address and certificates here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  {{- /* An audit serves no pod, and a node has room for one replica. */}}
  replicas: {{ ternary (min 1 $server.replicas) $server.replicas (not (empty $isAuditing)) }}
  {{- if $onHost }}
  # A node has room for one.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  # A replica that would serve fewer pods never becomes ready, and then none of the old ones goes.
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "interceptor.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        {{- include "interceptor.selector" . | nindent 8 }}
        app.kubernetes.io/component: server
        {{- with include "interceptor.podLabels" . }}{{ nindent 8 . }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $server.priorityClassName | quote }}
      hostNetwork: {{ $onHost }}
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations: {{- toYaml $server.tolerations | nindent 8 }}
      {{- if or $server.nodeSelector $server.affinity }}
      nodeSelector: {{- merge (dict) ($server.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toYaml | nindent 8 }}
      affinity: {{- toYaml $server.affinity | nindent 8 }}
      {{- else }}
      # Beside an agent, which relays the node's role to it.
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- pick (include "interceptor.affinity" . | fromYaml) "nodeAffinity" | toYaml | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "interceptor.selector" . | nindent 14 }}
              app.kubernetes.io/component: server
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: server
          {{- include "interceptor.image" . | nindent 10 }}
          args:
            - server
            - --listen=:{{ $server.port }}
            - --server-directory={{ .Release.Namespace }}/{{ $name }}
            - --agent-service-account={{ .Release.Namespace }}/{{ $agent }}
            {{- $flags := include "interceptor.flags" (dict "web-identity" $server.webIdentity "assume-role-arn" $server.assumeRoleArn) }}
            {{- print $flags (include "interceptor.sharedFlags" .) | trim | nindent 12 }}
            - --metrics-address=:{{ $server.metricsPort }}
            {{- if $server.tlsSecret }}
            - --tls-cert=/etc/interceptor/tls.crt
            - --tls-key=/etc/interceptor/tls.key
            {{- end }}
            {{- with $server.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- with include "interceptor.sharedEnv" . }}{{ trim . | nindent 12 }}{{ end }}
            {{- with include "interceptor.credentialsEnv" . }}{{ trim . | nindent 12 }}{{ end }}
            {{- with concat .Values.extraEnv $server.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: agents, containerPort: {{ $server.port }}}
          securityContext: {{- include "interceptor.unprivileged" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $server.resources | nindent 12 }}
          {{- include "interceptor.probes" . | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run/interceptor}
            - {name: peer-token, mountPath: /var/run/secrets/interceptor, readOnly: true}
            {{- if $server.tlsSecret }}
            - {name: tls, mountPath: /etc/interceptor, readOnly: true}
            {{- end }}
            {{- with include "interceptor.credentialsMount" . }}{{ trim . | nindent 12 }}{{ end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: run, emptyDir: {medium: Memory}}
        - name: peer-token
          projected:
            sources:
              - serviceAccountToken: {audience: interceptor-server, path: token, expirationSeconds: 3600}
        {{- with $server.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with include "interceptor.credentialsVolume" . }}{{ trim . | nindent 8 }}{{ end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "interceptor.selector" . | nindent 6 }}
      app.kubernetes.io/component: server
{{- end }}
