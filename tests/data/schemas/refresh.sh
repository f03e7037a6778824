#!/usr/bin/env bash
# Derives the schemas in this folder from their makers' packages. Needs npm and Go.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

npm init --yes >/dev/null
npm install --silent @grafana/schema@13.2.3 ts-json-schema-generator@2.9.0
types=./node_modules/@grafana/schema/dist/types/raw
{
  echo "import type { Dashboard } from '$types/dashboard/x/types.gen';"
  fields="dashboard: Dashboard;"
  for panel in heatmap stat statetimeline table timeseries; do
    echo "import type * as $panel from '$types/composable/$panel/panelcfg/x/types.gen';"
    fields+=" ${panel}_options: $panel.Options;"
    [ $panel = stat ] || fields+=" ${panel}_custom: $panel.FieldConfig;"
  done
  echo "export interface Parts { $fields }"
} >parts.ts
npx ts-json-schema-generator --path parts.ts --type Parts --no-top-ref --jsDoc none \
  --no-type-check --expose none --minify --out "$here/grafana.json"

api=github.com/prometheus-operator/prometheus-operator/pkg/apis/monitoring/v1
go mod init schemas
go get $api@v0.93.1
go get -tool sigs.k8s.io/controller-tools/cmd/controller-gen@v0.20.1
go tool controller-gen crd:maxDescLen=0 paths=$api output:dir=crds
cp crds/monitoring.coreos.com_{podmonitors,prometheusrules}.yaml "$here"
