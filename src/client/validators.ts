import { vBatchResult, vPreview, vResult, vStatus, vThresholdEvent } from "../protocol/validators.ts";

/** The result of `check` and `enforce`. */
export const resultValidator = /* @__PURE__ */ vResult();

/** The result of `checkAll` and `enforceAll`. */
export const batchResultValidator = /* @__PURE__ */ vBatchResult();

/** The result of `peek` and `recordUsage`. */
export const statusValidator = /* @__PURE__ */ vStatus();

/** The result of `previewCheck`. */
export const previewValidator = /* @__PURE__ */ vPreview();

/** The arguments of `onThreshold`. */
export const thresholdEventValidator = /* @__PURE__ */ vThresholdEvent();
