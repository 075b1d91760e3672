{{- $name := include "interceptor.name" . }}
{{- if and .Values.server.webIdentity (not .Values.server.enabled) }}
{{- fail "server.webIdentity needs server.enabled: only the server may request pods' tokens" }}
{{- end }}
{{- if and .Values.offEc2 (not .Values.sts.region) }}
{{- fail "offEc2 needs sts.region, which pods are told as their own" }}
{{- end }}
{{- $callsSts := not (or .Values.server.enabled .Values.detach) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "interceptor.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  # The new agent starts beside the old one. A declared port would keep it from being scheduled.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ .Values.maxSurge }}, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "interceptor.selector" . | nindent 8 }}
        app.kubernetes.io/component: agent
        {{- with include "interceptor.podLabels" . }}{{ nindent 8 . }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      hostNetwork: true
      # To enter pods' network namespaces.
      hostPID: true
      # The cluster's DNS may need credentials before it works.
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- include "interceptor.affinity" . | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "interceptor.image" . | nindent 10 }}
          args:
            {{- if .Values.detach }}
            - detach
            {{- include "interceptor.flags" (dict "stay" true "startup-taint" .Values.startupTaint "api-server" .Values.apiServer) | trim | nindent 12 }}
            {{- else }}
            - agent
            {{- $flags := include "interceptor.flags" (dict
              "listener-port" .Values.listenerPort
              "metrics-address" (printf ":%v" .Values.metrics.port)
              "require-imdsv2" (ternary (toString .Values.requireImdsv2) "" (kindIs "bool" .Values.requireImdsv2))
              "audit" .Values.audit
              "wire" (ternary "off" "" (eq (toString .Values.wire) "false"))
              "takeover-label" .Values.takeoverLabel
              "startup-taint" .Values.startupTaint
              "startup-spread" .Values.startupSpread) }}
            {{- print $flags (include "interceptor.exemptions" .) (include "interceptor.sharedFlags" .) | trim | nindent 12 }}
            {{- if eq (toString .Values.podExplain) "false" }}
            - --pod-explain=false
            {{- end }}
            {{- if .Values.server.enabled }}
            - --server-directory={{ .Release.Namespace }}/{{ $name }}-server
            {{- end }}
            {{- /* Always, since the agents that are being replaced must let a new server start. */}}
            - --exempt=namespace={{ .Release.Namespace }},service-account={{ $name }}-server
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: SERVICE_ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
            - {name: INTERCEPTOR_RELEASE, value: $(POD_NAMESPACE)/$(SERVICE_ACCOUNT)}
            {{- with .Values.takeFrom }}
            - {name: INTERCEPTOR_TAKE_FROM, value: {{ quote . }}}
            {{- end }}
            {{- if .Values.server.webIdentity }}
            - {name: INTERCEPTOR_WEB_IDENTITY, value: "true"}
            {{- end }}
            {{- with include "interceptor.sharedEnv" . }}{{ trim . | nindent 12 }}{{ end }}
            {{- if $callsSts }}{{ with include "interceptor.credentialsEnv" . }}{{ trim . | nindent 12 }}{{ end }}{{ end }}
            - {name: INTERCEPTOR_CGROUP_MOUNT, value: /host/cgroup}
            - {name: INTERCEPTOR_BPF_MOUNT, value: /host/bpf}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          {{- include "interceptor.probes" . | nindent 10 }}
          volumeMounts:
            - {name: run, mountPath: /run/interceptor}
            - {name: bpf, mountPath: /host/bpf}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            {{- if .Values.server.enabled }}
            - {name: server-token, mountPath: /var/run/secrets/interceptor, readOnly: true}
            {{- end }}
            {{- if $callsSts }}{{ with include "interceptor.credentialsMount" . }}{{ trim . | nindent 12 }}{{ end }}{{ end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: run, hostPath: {path: /run/interceptor, type: DirectoryOrCreate}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: pod-logs, hostPath: {path: /var/log/pods, type: DirectoryOrCreate}}
        {{- if .Values.server.enabled }}
        - name: server-token
          projected:
            sources:
              - serviceAccountToken: {audience: interceptor-server, path: token, expirationSeconds: 3600}
        {{- end }}
        {{- if $callsSts }}{{ with include "interceptor.credentialsVolume" . }}{{ trim . | nindent 8 }}{{ end }}{{ end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
