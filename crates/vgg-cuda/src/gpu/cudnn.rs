//! Runs convolutions with cuDNN's graph API. Each graph has one operation, as in PyTorch.

use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Name, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::{CUDNN_DATA_BFLOAT16, CUDNN_DATA_FLOAT};
use cudarc::cudnn::sys::cudnnHandle_t;
use vgg_backend::{Error, Precision, Result};

use super::Stream;
use super::api::call;
use super::descriptor::Descriptor;
use super::device::OwnedHandle;
use crate::conv::{ConvProblem, Direction, Operands, Workspace};

/// The unique IDs of x, w and y.
const TENSOR_UIDS: [i64; 3] = [b'x' as i64, b'w' as i64, b'y' as i64];
/// The byte alignment that tensor cores require. Every operand is in fact aligned to 256 bytes.
const ALIGNMENT: i64 = 16;

pub struct Cudnn(OwnedHandle<cudnnHandle_t>);

/// The engine configurations from cuDNN's heuristics for one problem, best first.
pub struct Convolution {
    configurations: Vec<Arc<Descriptor>>,
    precision: Precision,
}

impl Convolution {
    pub fn engine_count(&self) -> usize {
        self.configurations.len()
    }
}

/// A finalized execution plan descriptor.
pub struct ExecutionPlan(Arc<Descriptor>);

/// Returns the operation's descriptor type, and the attribute names of its x, w, y, convolution,
/// alpha and beta.
fn get_attribute_names(direction: Direction) -> (Kind, [Name; 6]) {
    match direction {
        Direction::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Direction::InputGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Direction::WeightGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    }
}

/// Whether an engine with the numerical note `note` is a deterministic, direct convolution that
/// accumulates in f32.
fn is_allowed(note: u32, precision: Precision) -> bool {
    let forbidden = [
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        CUDNN_NUMERICAL_NOTE_FFT,
        CUDNN_NUMERICAL_NOTE_WINOGRAD,
    ];
    let tf32 = precision == Precision::F32 && note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE as u32;
    !tf32 && forbidden.iter().all(|&other| other as u32 != note)
}

impl Cudnn {
    /// Creates a handle bound to `stream`, which must outlive it.
    pub fn new(stream: &Stream) -> Result<Self> {
        let (gpu, api) = (stream.gpu(), &stream.gpu().cudnn);
        // SAFETY: `cudnnDestroy` is the destructor for `cudnnCreate`, and a driver API stream is
        // also a runtime API stream.
        unsafe {
            let handle =
                OwnedHandle::create(gpu, api.cudnnDestroy, |raw| call!(api, cudnnCreate(raw)))?;
            call!(api, cudnnSetStream(handle.raw, stream.raw().cast()))?;
            Ok(Self(handle))
        }
    }

    pub fn query_heuristics(
        &self,
        problem: ConvProblem,
        precision: Precision,
    ) -> Result<Convolution> {
        let graph = (self.create_descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?)
            .with_child(CUDNN_ATTR_OPERATIONGRAPH_OPS, &self.build_operation(problem, precision)?)?
            .with_attribute(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[self.0.raw])?
            .finalize()?;
        let heuristic_results = [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK].map(|mode| {
            let heuristic = (self.create_descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?)
                .with_child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
                .with_attribute(CUDNN_ATTR_ENGINEHEUR_MODE, &[mode])?
                .finalize()?;
            let count = heuristic.get_descriptor_count(CUDNN_ATTR_ENGINEHEUR_RESULTS)?;
            heuristic.get_descriptors(
                CUDNN_ATTR_ENGINEHEUR_RESULTS,
                CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                count,
            )
        });
        // Either heuristic mode may fail for a shape.
        let configurations = match heuristic_results {
            [Err(error), Err(_)] => return Err(error),
            lists => lists.into_iter().flatten().flatten().collect(),
        };
        Ok(Convolution { configurations, precision })
    }

    /// Fails for the many configurations that reduce precision, are unsupported, or exceed
    /// `workspace`.
    pub fn build_plan(
        &self,
        convolution: &Convolution,
        index: usize,
        workspace: Workspace,
    ) -> Result<ExecutionPlan> {
        let configuration = &convolution.configurations[index];
        let reject = |reason: &str| Err(Error::Device(format!("the engine {reason}")));
        let engines = configuration.get_descriptors(
            CUDNN_ATTR_ENGINECFG_ENGINE,
            CUDNN_BACKEND_ENGINE_DESCRIPTOR,
            1,
        )?;
        let Some(engine) = engines.first() else { return reject("is missing") };
        let notes = engine.get_numerical_notes(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE)?;
        if !notes.iter().all(|&note| is_allowed(note, convolution.precision)) {
            return reject(&format!("has a disallowed numerical note: {notes:?}"));
        }
        let plan = (self.create_descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?)
            .with_child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)?
            .with_attribute(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[self.0.raw])?
            .finalize()?;
        let required_bytes = plan.get_i64(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
        if required_bytes > workspace.bytes as i64 {
            return reject(&format!(
                "needs a workspace of {required_bytes} bytes, but the limit is {}",
                workspace.bytes
            ));
        }
        Ok(ExecutionPlan(plan))
    }

    pub fn run(
        &self,
        plan: &ExecutionPlan,
        operands: Operands,
        workspace: Workspace,
    ) -> Result<()> {
        let variant_pack = (self.create_descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?)
            .with_attribute(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &operands)?
            .with_attribute(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &TENSOR_UIDS)?
            .with_attribute(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[workspace.start])?
            .finalize()?;
        // SAFETY: the handle is valid, and both descriptors are finalized. cuDNN uses
        // `variant_pack` only during the call.
        unsafe {
            call!(
                self.0.gpu.cudnn,
                cudnnBackendExecute(self.0.raw, plan.0.raw(), variant_pack.raw())
            )
        }
    }

    fn create_descriptor(&self, kind: Kind) -> Result<Descriptor> {
        Descriptor::new(&self.0.gpu, kind)
    }

    fn build_operation(
        &self,
        problem: ConvProblem,
        precision: Precision,
    ) -> Result<Arc<Descriptor>> {
        let padding = [problem.padding as i64; 2];
        let convolution = (self.create_descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?)
            .with_attribute(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &[CUDNN_DATA_FLOAT])?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[CUDNN_CROSS_CORRELATION])?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2_i64])?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &padding)?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &padding)?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_DILATIONS, &[1_i64; 2])?
            .with_attribute(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &[1_i64; 2])?
            .finalize()?;
        let (kind, [x, w, y, conv_attribute, alpha, beta]) = get_attribute_names(problem.direction);
        let data_type =
            if precision == Precision::Mixed { CUDNN_DATA_BFLOAT16 } else { CUDNN_DATA_FLOAT };
        let mut operation = self.create_descriptor(kind)?;
        for ((name, id), dims) in [x, w, y].into_iter().zip(TENSOR_UIDS).zip(problem.dims()) {
            // Dimensions are always in NCHW order. The strides select the NHWC layout.
            let [n, h, w, c] = dims.map(|length| length as i64);
            let tensor = (self.create_descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?)
                .with_attribute(CUDNN_ATTR_TENSOR_DATA_TYPE, &[data_type])?
                .with_attribute(CUDNN_ATTR_TENSOR_DIMENSIONS, &[n, c, h, w])?
                .with_attribute(CUDNN_ATTR_TENSOR_STRIDES, &[h * w * c, 1, w * c, c])?
                .with_attribute(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
                .with_attribute(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[ALIGNMENT])?
                .finalize()?;
            operation = operation.with_child(name, &tensor)?;
        }
        operation
            .with_child(conv_attribute, &convolution)?
            .with_attribute(alpha, &[1.0_f32])?
            .with_attribute(beta, &[0.0_f32])?
            .finalize()
    }
}
