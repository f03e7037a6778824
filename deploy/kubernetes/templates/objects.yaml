{{- /* The objects are the files beside Chart.yaml. Read as data, the rules keep their own braces. */}}
{{- $rules := .Files.Get "prometheusrule.yaml" | fromYaml }}
{{- $monitor := .Files.Get "podmonitor.yaml" | fromYaml }}
{{- $dashboards := .Files.Get "dashboards.yaml" | fromYaml }}

{{- $_ := set (first $monitor.spec.podMetricsEndpoints) "interval" .Values.podMonitor.interval }}
{{- with .Values.podMonitor.namespaces }}
{{-   $_ = set $monitor.spec "namespaceSelector" (dict "matchNames" .) }}
{{- end }}
{{- with .Values.dashboards.annotations }}
{{-   $_ = set $dashboards.metadata "annotations" . }}
{{- end }}

{{- $release := .Values.release | default .Values.labels.release }}
{{- if and (not $release) (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/Prometheus") }}
{{-   $found := list }}
{{-   range (lookup "monitoring.coreos.com/v1" "Prometheus" "" "").items }}
{{-     $found = dig "spec" "ruleSelector" "matchLabels" "release" "" . | append $found | compact | uniq }}
{{-   end }}
{{-   if gt (len $found) 1 }}
{{-     fail (printf "choose a Prometheus with --set release=NAME, of: %s" (sortAlpha $found | join ", ")) }}
{{-   end }}
{{-   $release = first $found }}
{{- end }}

{{- range $name, $object := dict "rules" $rules "podMonitor" $monitor "dashboards" $dashboards }}
{{-   if (get $.Values $name).enabled }}
{{-     $labels := mergeOverwrite $object.metadata.labels $.Values.labels }}
{{-     $_ = set $labels "release" ($release | default $labels.release) }}
{{-     $_ = set $object.metadata "namespace" $.Release.Namespace }}
---
{{ toYaml $object }}
{{-   end }}
{{- end }}
