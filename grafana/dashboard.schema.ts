// Grafana's published types, put together for scripts/check-dashboard.
import type * as grafana from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeline from "@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen";
import type * as series from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON holds an enum's value, not its name.
type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

// The package has no type for a Prometheus query.
type Query = grafana.DataQuery & { expr: string; legendFormat?: string; instant?: boolean };

// Stricter than Grafana in one way: every panel needs a title, a description, a unit and queries.
type Panel<Type, Options, Custom> = Omit<grafana.Panel, "type" | "options" | "targets" | "fieldConfig"> & {
  type: Type;
  title: string;
  description: string;
  options?: Partial<Options>;
  targets: Query[];
  fieldConfig: Omit<grafana.FieldConfigSource, "defaults"> & {
    defaults: Omit<grafana.FieldConfig, "custom"> & { unit: string; custom?: Custom };
  };
};

export type Dashboard = Json<
  Omit<grafana.Dashboard, "panels"> & {
    panels: Array<
      | grafana.RowPanel
      | Panel<"stat", stat.Options, never>
      | Panel<"state-timeline", timeline.Options, timeline.FieldConfig>
      | Panel<"timeseries", series.Options, series.FieldConfig>
    >;
  }
>;
