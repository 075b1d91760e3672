{{- if .Values.server.enabled }}
{{- $name := printf "%s-pod-status" (include "interceptor.name" .) }}
{{- /* The keys that flags give to the role and the external ID, in any form of extraArgs. */}}
{{- $flags := print (include "interceptor.sharedFlags" .) " " (toJson .Values.server.extraArgs) }}
{{- $renamed := list }}
{{- range regexFindAll `--(iam-role-key|role-key|iam-external-id|external-id-key)(=|"[\s,-]+")[\w./-]+` $flags -1 }}
{{- $renamed = append $renamed (regexFind `[\w./-]+$` .) }}
{{- end }}
{{- /* The labels that exemptions and rules name. */}}
{{- $labels := list }}
{{- range include "interceptor.rules" . | fromJsonArray }}
{{- $labels = concat $labels (keys (.match.podLabels | default dict) | sortAlpha) }}
{{- end }}
{{- range regexFindAll `label:[\w./-]+` (print (include "interceptor.exemptions" .) $flags) -1 }}
{{- $labels = append $labels (trimPrefix "label:" .) }}
{{- end }}
# A write to pods/status can change a pod's annotations, and every node may make one. The server would
# then give a taken node any role that its pods' namespaces allow. This runs inside the API server.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status]}
  variables:
    - {name: byNode, expression: "'system:nodes' in request.userInfo.groups"}
    - {name: now, expression: "object.metadata.?annotations.orValue({})"}
    - {name: before, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: a node may not change a pod's annotations or labels through pods/status
      expression: >-
        !variables.byNode || variables.now == variables.before && object.metadata.?labels == oldObject.metadata.?labels
    # Some CNIs annotate pods this way, with a token that lies on every node.
    - message: the annotations that decide a pod's AWS role may not be changed through pods/status
      expression: >-
        variables.now == variables.before || [variables.now, variables.before].all(annotations, annotations.all(key,
          !(key.startsWith('iam.') || key in {{ toJson $renamed }})
          || key in variables.now && key in variables.before && variables.now[key] == variables.before[key]))
    {{- range $labels | uniq }}
    - message: the label {{ . }} bears on what a pod gets from AWS, and may not be changed through pods/status
      expression: object.metadata.?labels[?{{ squote . }}] == oldObject.metadata.?labels[?{{ squote . }}]
    {{- end }}
    # A static pod's mirror lives again with its node, and gets no role.
    - message: a pod that has finished cannot run again
      expression: >-
        !variables.byNode || 'kubernetes.io/config.mirror' in variables.before
        || !(oldObject.status.?phase.orValue('') in ['Succeeded', 'Failed'])
        || object.status.?phase.orValue('') in ['Succeeded', 'Failed']
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "interceptor.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
