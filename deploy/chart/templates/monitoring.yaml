{{- define "interceptor.monitoringMetadata" -}}
name: {{ include "interceptor.name" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "interceptor.labels" . | nindent 2 }}
  {{- with .Values.metrics.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "interceptor.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "interceptor.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # The agent cannot declare its port, so the address is put together here.
    {{- range $component, $port := dict "agent" .Values.metrics.port "server" .Values.server.metricsPort }}
    - relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: {{ $component }}, action: keep}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ $port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ $port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
{{- end }}
{{- if .Values.metrics.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "interceptor.monitoringMetadata" . | nindent 2 }}
spec:
  {{- $manual := .Values.metrics.manualUrl | default "docs" | trimSuffix "/" }}
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: docs/" (printf "runbook_url: %s/" $manual) | trim | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "interceptor.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  interceptor.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
