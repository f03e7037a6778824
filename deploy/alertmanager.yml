# One hang is one notification. Put your own receivers at the bottom.
templates:
  - alertmanager.tmpl

route:
  receiver: warnings
  group_by: [alertname, run]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: ['alertname="TrainingHung"']
      receiver: pager
      # The rules have already joined the ranks into one alert, so there is nothing to wait for.
      group_by: [alertname, run, world]
      group_wait: 0s
      group_interval: 5s

inhibit_rules:
  # A hung job also trips warnings about its speed and its waits. The page says it all.
  - source_matchers: ['alertname="TrainingHung"']
    target_matchers: ['severity="warning"', 'alertname=~"Training.*|HangExporter.*"']
    equal: [run]
  # A job whose log is followed as well as its ranks would page again when the log's limit ends.
  - source_matchers: ['alertname="TrainingHung"', 'world!="log"']
    target_matchers: ['alertname="TrainingHung"', 'world="log"']
    equal: [run]

receivers:
  # With no integration, an alert shows only in Alertmanager's own page. For example:
  #
  #   slack_configs:
  #     - api_url_file: /etc/alertmanager/slack-url
  #       send_resolved: true
  #       title: '{{ template "training.title" . }}'
  #       text: '{{ template "training.text" . }}'
  #       fallback: '{{ template "training.title" . }}' # the default shows labels as they are
  - name: pager
  - name: warnings
