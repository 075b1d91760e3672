{{- if .Values.server.enabled }}
{{- $agent := include "interceptor.name" . }}
{{- $name := printf "%s-server" $agent }}
{{- $server := .Values.server }}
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
  replicas: {{ $server.replicas }}
  {{- if $server.hostNetwork }}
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
      hostNetwork: {{ $server.hostNetwork }}
      dnsPolicy: Default
      enableServiceLinks: false
      tolerations: {{- toYaml $server.tolerations | nindent 8 }}
      nodeSelector: {{- toYaml $server.nodeSelector | nindent 8 }}
      {{- with $server.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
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
            {{- with concat .Values.extraEnv $server.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: agents, containerPort: {{ $server.port }}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $server.resources | nindent 12 }}
          {{- include "interceptor.probes" . | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run/interceptor}
            - {name: peer-token, mountPath: /var/run/secrets/interceptor, readOnly: true}
            {{- if $server.tlsSecret }}
            - {name: tls, mountPath: /etc/interceptor, readOnly: true}
            {{- end }}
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
