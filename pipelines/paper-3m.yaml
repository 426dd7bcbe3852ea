# The 3,590,000-row experiment of Deep Embedding Forest (section 6.1), on the synthetic log.
# See docs/benchmarks/paper.md.
#   embedforest generate runs/paper/3m --rows 3590000 --dense 300 --seed 2
#   embedforest generate runs/paper/valid --rows 200000 --dense 300 --seed 0
#   embedforest generate runs/paper/test --rows 3640000 --dense 300 --seed 1
name: paper
task: binary
data:
  train: ../runs/paper/3m/log
  valid: ../runs/paper/valid/log
  test: ../runs/paper/test/log
  label: click
network:
  width: 128  # three texts and the dense columns: a stacking vector of 512
  residual_units: [128, 64]
  numbers: embedded
  dot_products: false
  head: false
  learning_rate: 0.0005  # the paper gives no rates; these did best on validation rows at 3.59M
  embedding_rate: 0.15
  epochs: 22
forest:
  rows: all
  engine: [lightgbm, xgboost]
  rounds: {xgboost: 1108, lightgbm: 678}
  xgboost: {max_depth: 7}
  lightgbm: {num_leaves: 128}
refine:
  enabled: true
  engine: lightgbm
features:
  counting: false
  combinations: 0
  overlap: false
  linear_score: false
  text: [query, keyword, title]
  numeric: [
    dense_0, dense_1, dense_2, dense_3, dense_4, dense_5, dense_6, dense_7, dense_8, dense_9, dense_10, dense_11,
    dense_12, dense_13, dense_14, dense_15, dense_16, dense_17, dense_18, dense_19, dense_20, dense_21, dense_22,
    dense_23, dense_24, dense_25, dense_26, dense_27, dense_28, dense_29, dense_30, dense_31, dense_32, dense_33,
    dense_34, dense_35, dense_36, dense_37, dense_38, dense_39, dense_40, dense_41, dense_42, dense_43, dense_44,
    dense_45, dense_46, dense_47, dense_48, dense_49, dense_50, dense_51, dense_52, dense_53, dense_54, dense_55,
    dense_56, dense_57, dense_58, dense_59, dense_60, dense_61, dense_62, dense_63, dense_64, dense_65, dense_66,
    dense_67, dense_68, dense_69, dense_70, dense_71, dense_72, dense_73, dense_74, dense_75, dense_76, dense_77,
    dense_78, dense_79, dense_80, dense_81, dense_82, dense_83, dense_84, dense_85, dense_86, dense_87, dense_88,
    dense_89, dense_90, dense_91, dense_92, dense_93, dense_94, dense_95, dense_96, dense_97, dense_98, dense_99,
    dense_100, dense_101, dense_102, dense_103, dense_104, dense_105, dense_106, dense_107, dense_108, dense_109,
    dense_110, dense_111, dense_112, dense_113, dense_114, dense_115, dense_116, dense_117, dense_118, dense_119,
    dense_120, dense_121, dense_122, dense_123, dense_124, dense_125, dense_126, dense_127, dense_128, dense_129,
    dense_130, dense_131, dense_132, dense_133, dense_134, dense_135, dense_136, dense_137, dense_138, dense_139,
    dense_140, dense_141, dense_142, dense_143, dense_144, dense_145, dense_146, dense_147, dense_148, dense_149,
    dense_150, dense_151, dense_152, dense_153, dense_154, dense_155, dense_156, dense_157, dense_158, dense_159,
    dense_160, dense_161, dense_162, dense_163, dense_164, dense_165, dense_166, dense_167, dense_168, dense_169,
    dense_170, dense_171, dense_172, dense_173, dense_174, dense_175, dense_176, dense_177, dense_178, dense_179,
    dense_180, dense_181, dense_182, dense_183, dense_184, dense_185, dense_186, dense_187, dense_188, dense_189,
    dense_190, dense_191, dense_192, dense_193, dense_194, dense_195, dense_196, dense_197, dense_198, dense_199,
    dense_200, dense_201, dense_202, dense_203, dense_204, dense_205, dense_206, dense_207, dense_208, dense_209,
    dense_210, dense_211, dense_212, dense_213, dense_214, dense_215, dense_216, dense_217, dense_218, dense_219,
    dense_220, dense_221, dense_222, dense_223, dense_224, dense_225, dense_226, dense_227, dense_228, dense_229,
    dense_230, dense_231, dense_232, dense_233, dense_234, dense_235, dense_236, dense_237, dense_238, dense_239,
    dense_240, dense_241, dense_242, dense_243, dense_244, dense_245, dense_246, dense_247, dense_248, dense_249,
    dense_250, dense_251, dense_252, dense_253, dense_254, dense_255, dense_256, dense_257, dense_258, dense_259,
    dense_260, dense_261, dense_262, dense_263, dense_264, dense_265, dense_266, dense_267, dense_268, dense_269,
    dense_270, dense_271, dense_272, dense_273, dense_274, dense_275, dense_276, dense_277, dense_278, dense_279,
    dense_280, dense_281, dense_282, dense_283, dense_284, dense_285, dense_286, dense_287, dense_288, dense_289,
    dense_290, dense_291, dense_292, dense_293, dense_294, dense_295, dense_296, dense_297, dense_298, dense_299
  ]
