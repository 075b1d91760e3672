{{- define "interceptor.name" -}}
{{- $chart := .Values.nameOverride | default "interceptor" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name $chart) (contains $chart .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{/* `interceptor status` finds pods by the first of these labels and by their component, so no override changes it. */}}
{{- define "interceptor.selector" -}}
app.kubernetes.io/name: interceptor
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "interceptor.labels" -}}
{{ include "interceptor.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- with include "interceptor.commonLabels" . }}{{ nindent 0 . }}{{ end }}
{{- end -}}

{{/* Without those that the chart sets itself. */}}
{{- define "interceptor.commonLabels" -}}
{{- $labels := .Values.commonLabels | default dict }}
{{- range list "name" "instance" "component" "version" "managed-by" }}{{ $labels = omit $labels (print "app.kubernetes.io/" .) }}{{ end }}
{{- with omit $labels "helm.sh/chart" }}{{ toYaml . }}{{ end }}
{{- end -}}

{{- define "interceptor.podLabels" -}}
{{- $labels := deepCopy (.Values.podLabels | default dict) }}
{{- with merge $labels (include "interceptor.commonLabels" . | fromYaml) }}{{ toYaml . }}{{ end }}
{{- end -}}

{{/* No agent can run on these nodes. A node fits if it fits any one term, so each term says so. */}}
{{- define "interceptor.affinity" -}}
{{- $skipped := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate" "hybrid" "auto") }}
{{- $affinity := deepCopy (.Values.affinity | default dict) }}
{{- $terms := dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) $affinity }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (append (.matchExpressions | default list) $skipped) }}{{ end }}
{{- merge $affinity (dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms))) | toYaml }}
{{- end -}}

{{- define "interceptor.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* Takes a map of flags, and leaves out those that are empty or false. */}}
{{- define "interceptor.flags" -}}
{{- range $name, $value := . }}
{{- if $value }}
- {{ printf "--%s=%v" $name $value | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "interceptor.sharedFlags" -}}
{{- with .Values }}
{{- include "interceptor.flags" (dict
  "profile" .profile
  "platform" .platform
  "base-role-arn" .baseRoleArn
  "default-role" .defaultRole
  "cluster-name" .clusterName
  "session-duration" .session.duration
  "session-name" .session.name
  "session-tags" (join "," .session.tags)
  "source-identity" .session.sourceIdentity
  "session-policies" .session.policies
  "role-chaining" .roleChaining
  "container-roles" .containerRoles
  "off-ec2" .offEc2
  "region" .sts.region
  "sts-endpoint" .sts.endpoint
  "sts-proxy" .sts.proxy
  "api-server" .apiServer
  "watch-period" .watchPeriod
  "log-level" .log.level
  "log-format" .log.format) }}
{{- if eq (toString .namespaceAnnotations) "false" }}
- --namespace-annotations=false
{{- end }}
{{- if kindIs "map" .extraArgs }}
{{- range $name, $value := .extraArgs }}
{{- range ternary $value (list $value) (kindIs "slice" $value) }}
{{- /* Helm reads every number as a float, and would print 1e+06. */}}
{{- $text := ternary (toJson .) (toString .) (kindIs "float64" .) }}
- {{ ternary (printf "--%s" $name) (printf "--%s=%s" $name $text) (has $text (list "" "<nil>")) | quote }}
{{- end }}
{{- end }}
{{- else }}
{{- range .extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* As JSON. The administrator's own come first. */}}
{{- define "interceptor.rules" -}}
{{- concat (.Values.rules | default list) ((.Values.suggested).rules | default list) | default list | toJson }}
{{- end -}}

{{- define "interceptor.rulesFile" -}}
{{- dict "rules" (include "interceptor.rules" . | fromJsonArray) | toYaml }}
{{- end -}}

{{/* Whoever makes the roles themselves may not have let the daemons read rules, so there they wait for a first rule. */}}
{{- define "interceptor.hasRuleBook" -}}
{{- if or .Values.rbac.create .Values.rbac.ruleSources (include "interceptor.rules" . | fromJsonArray) }}true{{ end }}
{{- end -}}

{{- define "interceptor.sharedEnv" -}}
{{- if include "interceptor.hasRuleBook" . }}
- {name: INTERCEPTOR_RULES, value: {{ .Release.Namespace }}/{{ include "interceptor.name" . }}-rules}
{{- end }}
{{- if or .Values.rbac.create .Values.rbac.ruleSources }}
- {name: INTERCEPTOR_RULE_SOURCES, value: "true"}
{{- end }}
{{- $accepted := join "," (.Values.acceptLoss | default list) | nospace | splitList "," | compact }}
{{- range $accepted }}
{{- if not (regexMatch `^(\*|[a-z0-9-]+)(@[A-Za-z0-9._-]+)?$` .) }}
{{- fail (printf "acceptLoss: %q is no namespace's name, nor * for all; write it as --set 'acceptLoss={shop,batch}'" .) }}
{{- end }}
{{- end }}
{{- with $accepted }}
- {name: INTERCEPTOR_ACCEPT_LOSS, value: {{ join "," . | quote }}}
{{- end }}
{{- end -}}

{{- define "interceptor.exemptions" -}}
{{- range concat (.Values.exempt | default list) ((.Values.suggested).exempt | default list) }}
{{- $terms := list }}
{{- range $field, $value := . }}
{{- if and (ne $field "static") (not $value) }}
{{- fail (printf "exempt: %s is empty, which would mean all: give it a value, or leave it out" $field) }}
{{- end }}
{{- end }}
{{- if not (or .static .namespace) }}
{{- fail "exempt: each entry needs a namespace, or static: true" }}
{{- end }}
{{- if contains "," (print .namespace .serviceAccount .labels) }}
{{- fail "exempt: an entry names one namespace and one account, so it holds no comma" }}
{{- end }}
{{- if .static }}{{ $terms = append $terms "static" }}{{ end }}
{{- with .namespace }}{{ $terms = append $terms (printf "namespace=%s" .) }}{{ end }}
{{- with .serviceAccount }}{{ $terms = append $terms (printf "service-account=%s" .) }}{{ end }}
{{- range $key, $value := .labels }}{{ $terms = append $terms (printf "label:%s=%s" $key $value) }}{{ end }}
- {{ printf "--exempt=%s" (join "," $terms) | quote }}
{{- end }}
{{- end -}}

{{/* They run in the container, since with hostNetwork the old pod would answer the new one's HTTP probe. */}}
{{- define "interceptor.probes" -}}
readinessProbe:
  exec: {command: [interceptor, ready, --wait=4s]}
  periodSeconds: 5
  timeoutSeconds: 10
  failureThreshold: 2
livenessProbe:
  exec: {command: [interceptor, alive]}
  periodSeconds: 30
  timeoutSeconds: 15
  initialDelaySeconds: 30
{{- end -}}

{{/* A hook's pod may run on any node that is up. */}}
{{- define "interceptor.hookTolerations" -}}
- {operator: Exists, effect: NoSchedule}
# These match no taint. They keep out the default ones, which would allow a node that is down.
- {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
- {key: node.kubernetes.io/not-ready, value: never, effect: NoExecute}
{{- end -}}

{{- define "interceptor.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end -}}
