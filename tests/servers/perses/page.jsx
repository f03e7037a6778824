// Perses's own dashboard view, for `window.dashboard` and the Prometheus at `window.prometheus`.
import { ThemeProvider } from "@mui/material";
import { ChartsProvider, SnackbarProvider, generateChartsTheme, getTheme } from "@perses-dev/components";
import { ViewDashboard } from "@perses-dev/dashboards";
import { PluginRegistry, ValidationProvider, dynamicImportPluginLoader } from "@perses-dev/plugin-system";
import * as prometheus from "@perses-dev/prometheus-plugin";
import * as stat from "@perses-dev/stat-chart-plugin";
import * as states from "@perses-dev/status-history-chart-plugin";
import * as table from "@perses-dev/table-plugin";
import * as lines from "@perses-dev/timeseries-chart-plugin";
import { QueryClient, QueryClientProvider } from "@tanstack/react-query";
import { createRoot } from "react-dom/client";
import { MemoryRouter } from "react-router-dom";
import { QueryParamProvider } from "use-query-params";
import { ReactRouter6Adapter } from "use-query-params/adapters/react-router-6";

stat.StatChart.queryOptions = { mode: "instant" }; // as our single values ask of Grafana

const theme = getTheme("light");
const plugins = dynamicImportPluginLoader(
  [prometheus, stat, states, table, lines].map((plugin) => ({
    resource: plugin.getPluginModule(),
    importPlugin: async () => plugin,
  })),
);
const source = {
  kind: "GlobalDatasource",
  metadata: { name: "prometheus" },
  spec: {
    default: true,
    plugin: { kind: "PrometheusDatasource", spec: { directUrl: window.prometheus, scrapeInterval: "2s" } },
  },
};
const sources = {
  getDatasource: async () => undefined,
  getGlobalDatasource: async () => source,
  listDatasources: async () => [],
  listGlobalDatasources: async () => [source],
};
window.queries = new QueryClient({ defaultOptions: { queries: { retry: false } } });

createRoot(document.body.appendChild(document.createElement("div"))).render(
  <MemoryRouter>
    <QueryParamProvider adapter={ReactRouter6Adapter}>
      <QueryClientProvider client={window.queries}>
        <ThemeProvider theme={theme}>
          <ChartsProvider chartsTheme={generateChartsTheme(theme, {})}>
            <SnackbarProvider>
              <PluginRegistry pluginLoader={plugins} defaultPluginKinds={{ Panel: "TimeSeriesChart" }}>
                <ValidationProvider>
                  <ViewDashboard dashboardResource={window.dashboard} datasourceApi={sources} isReadonly />
                </ValidationProvider>
              </PluginRegistry>
            </SnackbarProvider>
          </ChartsProvider>
        </ThemeProvider>
      </QueryClientProvider>
    </QueryParamProvider>
  </MemoryRouter>,
);
