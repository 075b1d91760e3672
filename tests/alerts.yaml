# For `promtool test rules`: each alert fires for the sick node, and none for the healthy one.
rule_files: [../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'interceptor_watch_age_seconds{instance="well"}', values: 19x20}
      - {series: 'interceptor_watch_age_seconds{instance="sick"}', values: 0+60x20}
      - {series: 'interceptor_hooks_working{instance="well"}', values: 1x20}
      - {series: 'interceptor_hooks_working{instance="sick"}', values: 0x20}
      - {series: 'interceptor_repairs_total{instance="well"}', values: 1x20}
      - {series: 'interceptor_repairs_total{instance="sick"}', values: 0x10 1x10}
      - {series: 'interceptor_crashes_total{instance="well"}', values: 1x20}
      - {series: 'interceptor_crashes_total{instance="sick"}', values: 0x10 1x10}
      - {series: 'interceptor_rules_unusable{instance="well"}', values: 0x20}
      - {series: 'interceptor_rules_unusable{instance="sick"}', values: 1x20}
      - {series: 'interceptor_rule_losses{instance="sick", rule="incident"}', values: _x14 2x5}
      - {series: 'interceptor_lowest_lifetime_seconds{instance="well"}', values: 450x20}
      - {series: 'interceptor_session_errors{instance="well"}', values: 0x20}
      - {series: 'interceptor_lowest_lifetime_seconds{instance="sick"}', values: 1800-60x20}
      - {series: 'interceptor_session_errors{instance="sick"}', values: 1x20}
      - {series: 'interceptor_requests_total{instance="well", outcome="no_role"}', values: 0+5x20}
      - {series: 'interceptor_requests_total{instance="sick", outcome="refused"}', values: 0+5x20}
      - {series: 'interceptor_ready{instance="well"}', values: 0x2 1x18}
      - {series: 'interceptor_ready{instance="sick"}', values: 0x20}
      - {series: 'interceptor_wires_missing{instance="well"}', values: 0x20}
      - {series: 'interceptor_wires_missing{instance="sick"}', values: 1x20}
      - {series: 'interceptor_runtime_unreachable{instance="well"}', values: 0x13 1 0x6}
      - {series: 'interceptor_runtime_unreachable{instance="sick"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="InterceptorWatchStale", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorHooksLost", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorHooksRepaired", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorCrashed", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorRulesUnusable"}', value: 1}
          - {labels: '{alertname="InterceptorRuleTookRoles"}', value: 1}
          - {labels: '{alertname="InterceptorCredentialsNearExpiry", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorRefusals", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorNotReady", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorWireMissing", instance="sick"}', value: 1}
          - {labels: '{alertname="InterceptorRuntimeUnreachable", instance="sick"}', value: 1}
