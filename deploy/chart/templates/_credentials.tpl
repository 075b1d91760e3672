{{/* What the pods that call STS need for `credentials`: the servers, or else the agents. */}}

{{- define "interceptor.credentialsEnv" -}}
{{- $own := .Values.credentials | default dict }}
{{- if gt (len (compact (list $own.secret $own.file $own.webIdentityRoleArn))) 1 }}
{{- fail "credentials: give one of secret, file and webIdentityRoleArn" }}
{{- end }}
{{- if or $own.secret $own.file }}
- {name: AWS_SHARED_CREDENTIALS_FILE, value: {{ printf "/etc/interceptor-aws/%s" (base ($own.file | default "credentials")) | quote }}}
{{- end }}
{{- with $own.webIdentityRoleArn }}
- {name: AWS_ROLE_ARN, value: {{ quote . }}}
- {name: AWS_WEB_IDENTITY_TOKEN_FILE, value: /etc/interceptor-aws/token}
{{- end }}
{{- /* The SDK's own exchange of a web identity goes by this variable, and by no flag. */}}
{{- $name := "AWS_ENDPOINT_URL_STS" }}
{{- if and .Values.sts.endpoint (not (contains $name (toJson (list .Values.extraEnv .Values.server.extraEnv)))) }}
- {name: {{ $name }}, value: {{ quote .Values.sts.endpoint }}}
{{- end }}
{{- end -}}

{{- define "interceptor.credentialsMount" -}}
{{- if include "interceptor.credentialsVolume" . }}
- {name: aws-credentials, mountPath: /etc/interceptor-aws, readOnly: true}
{{- end }}
{{- end -}}

{{- define "interceptor.credentialsVolume" -}}
{{- $own := .Values.credentials | default dict }}
{{- /* It is optional, so that the pod starts and can say that it is missing. */}}
{{- with $own.secret }}
- {name: aws-credentials, secret: {secretName: {{ quote . }}, optional: true}}
{{- end }}
{{- /* The whole folder, since a mount of the file would not see it replaced. */}}
{{- with $own.file }}
- {name: aws-credentials, hostPath: {path: {{ dir . | quote }}, type: DirectoryOrCreate}}
{{- end }}
{{- if $own.webIdentityRoleArn }}
- name: aws-credentials
  projected:
    sources:
      - serviceAccountToken: {audience: sts.amazonaws.com, path: token, expirationSeconds: 3600}
{{- end }}
{{- end -}}
