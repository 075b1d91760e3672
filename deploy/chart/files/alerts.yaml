groups:
  - name: interceptor
    rules:
      - alert: InterceptorWatchStale
        # Longer than the longest --watch-period.
        expr: interceptor_watch_age_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#watch-stale
          summary: "{{ $labels.instance }} does not hear about {{ $labels.resource }}."
          description: Known pods are served; new pods and changes are not. `interceptor status` names the cause.
      - alert: InterceptorHooksLost
        expr: interceptor_hooks_working == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          runbook_url: docs/failures.md#hooks-lost
          summary: "Calls on {{ $labels.instance }} do not reach the agent."
          description: Run `interceptor preflight` in the agent's pod.
      - alert: InterceptorHooksRepaired
        expr: increase(interceptor_repairs_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#hooks-repaired
          summary: "Something removed a {{ $labels.what }} on {{ $labels.instance }}."
          description: The agent has put it back. Find out what removed it.
      - alert: InterceptorCrashed
        expr: increase(interceptor_crashes_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#crashed
          summary: "The agent on {{ $labels.instance }} has crashed or hung."
          description: It was started again at once. Its log has the cause.
      - alert: InterceptorRulesUnusable
        expr: max(interceptor_rules_unusable) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          runbook_url: docs/failures.md#rules-unusable
          summary: The access rules cannot be used.
          description: "The last good ones stay in force, and a new node serves no role. `interceptor status` names the cause."
      - alert: InterceptorRuleTookRoles
        expr: sum by (rule) (interceptor_rule_losses) > 0
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#rule-took-roles
          summary: "A change to the rule {{ $labels.rule }} took the role of {{ $value }} running pod(s)."
          description: Each has a RoleWithdrawn Event. If that was not meant, change the rule back.
      - alert: InterceptorCredentialsNearExpiry
        # A healthy session of the shortest length always has 6 minutes left.
        expr: interceptor_lowest_lifetime_seconds < 300 or (interceptor_lowest_lifetime_seconds < 1200 and interceptor_session_errors > 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          runbook_url: docs/failures.md#near-expiry
          summary: "A session on {{ $labels.instance }} is not being renewed."
          description: "`interceptor status` names the role and the error."
      - alert: InterceptorRefusals
        expr: sum by (instance, outcome) (rate(interceptor_requests_total{outcome=~"refused|sts_denied|unavailable|unknown_caller|limited"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#refusals
          summary: "Pods on {{ $labels.instance }} get no credentials: {{ $labels.outcome }}."
          description: "`interceptor tail` shows which, and `interceptor explain` why."
      - alert: InterceptorNotReady
        # Longer than any start. A rollout that has stopped by itself leaves its new pod so.
        expr: interceptor_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#not-ready
          summary: "The daemon at {{ $labels.instance }} is not ready."
          description: "`interceptor status` says what it waits for."
      - alert: InterceptorWireMissing
        expr: interceptor_wires_missing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#wire-missing
          summary: "{{ $value }} pod(s) on {{ $labels.instance }} have no wire."
          description: "Their sandboxes and nested containers get no credentials. `interceptor status` names them, and the cause."
      - alert: InterceptorRuntimeUnreachable
        expr: interceptor_runtime_unreachable > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook_url: docs/failures.md#runtime-unreachable
          summary: "The agent on {{ $labels.instance }} cannot ask the container runtime."
          description: A container with a role of its own may fail its first call.
